"""The graph that back ends read: its operations, its verifier and its passes. It knows no jaxpr."""
