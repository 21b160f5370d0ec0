//! Why a command did not succeed, and the exit code that says so.

use std::fmt::Display;
use std::process::ExitCode;

use crate::print;

#[derive(Debug)]
pub struct Failure {
    code: u8,
    /// Absent if the command has said all there is to say.
    message: Option<String>,
}

impl Failure {
    /// The job or the check failed.
    pub fn failed(message: impl Display) -> Self {
        Self { code: 1, message: Some(message.to_string()) }
    }

    /// Wrong usage or bad input.
    pub fn bad_input(message: impl Display) -> Self {
        Self { code: 2, message: Some(message.to_string()) }
    }

    pub fn with_advice(self, advice: &str) -> Self {
        Self { message: self.message.map(|message| format!("{message}\n{advice}")), ..self }
    }

    pub fn already_told(self) -> Self {
        Self { message: None, ..self }
    }

    pub fn report(self) -> ExitCode {
        if let Some(message) = self.message {
            print::to_stderr(format_args!("error: {message}"));
        }
        ExitCode::from(self.code)
    }
}

impl<E: std::error::Error> From<E> for Failure {
    fn from(error: E) -> Self {
        Self::failed(error)
    }
}
