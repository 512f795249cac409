"""One module for each web page."""
