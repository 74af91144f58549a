"""What a recipe may say, and where recipes are found."""
