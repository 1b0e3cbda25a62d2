"""Questions about a flow: how it bends, whether it is one, and where it tends."""
