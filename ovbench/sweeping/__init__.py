"""Matrix files to cases, and the executors that run them."""
