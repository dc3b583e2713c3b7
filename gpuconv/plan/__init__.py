"""From a problem to the launches that solve it. Free of torch."""
