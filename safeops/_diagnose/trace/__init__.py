"""Follow one step: the tracer, where each value came from, and call sites."""
