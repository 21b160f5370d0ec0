//! Job files, verdicts and recovery plans, as a pure state machine.
