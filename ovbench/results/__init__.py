"""Result files, and the rows derived from them."""
