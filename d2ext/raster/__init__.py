"""Reading images of any size by window, and merging what was found in the windows."""
