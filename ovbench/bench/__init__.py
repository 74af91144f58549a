"""Cases, engines and the rounds that time them."""
