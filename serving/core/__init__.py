"""The one request path behind both protocols, and the life of the process."""
