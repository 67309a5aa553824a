class KerfError(Exception):
    """Kerf refused something. The message names the cause."""
