"""One module for each layout. None of them opens a file."""
