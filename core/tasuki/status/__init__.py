"""`tasuki status`: what a gateway says of itself and its workers."""
