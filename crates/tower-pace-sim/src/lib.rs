//! A simulated rate-limited LLM provider.
