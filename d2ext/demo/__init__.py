"""Generated scenes, and a tour of both systems on them."""
