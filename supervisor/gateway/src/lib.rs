//! The OpenAI-compatible address that outlives the engine behind it.
