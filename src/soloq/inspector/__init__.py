"""The methods of `Inspector`. They check their arguments, and call store/inspection/."""
