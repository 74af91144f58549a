"""From a request to cases, and the rounds that time them."""
