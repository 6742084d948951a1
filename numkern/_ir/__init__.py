"""What a back end is asked to do. The dispatcher and both back ends import this; it imports none of them."""
