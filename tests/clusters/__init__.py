"""Real cluster software for the tests of `submit`. Every daemon and client runs inside a network namespace."""
