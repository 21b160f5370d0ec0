//! Other people's engines behind the gateway.
