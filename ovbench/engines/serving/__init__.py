"""What the engines that serve a load share: its requests, and the traffic that sends them."""
