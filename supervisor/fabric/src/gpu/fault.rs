//! What can go wrong with a GPU, and which of it leaves the GPU unusable.

use std::fmt;

/// A fault of a GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// The driver reported a numbered error.
    Xid(Xid),
    /// The count of uncorrectable memory errors rose.
    UncorrectableMemoryError,
    /// The driver can no longer reach the GPU, or refuses it until it is reset.
    Lost,
}

/// One of the driver's numbered errors.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Xid(pub u64);

impl Fault {
    /// Whether the GPU needs a reset.
    pub fn is_fatal(self) -> bool {
        match self {
            Self::Xid(xid) => xid.is_fatal(),
            Self::UncorrectableMemoryError | Self::Lost => true,
        }
    }
}

impl Xid {
    /// Whether the GPU needs a reset. Other Xids are harmless, or end only the program.
    pub fn is_fatal(self) -> bool {
        // NVIDIA's catalog also asks for a reset after 109, which its own device plugin ignores.
        [46, 48, 62, 64, 74, 79, 95, 110, 119, 120, 136, 140, 143, 155, 156, 158].contains(&self.0)
    }

    /// What the number means, in a few words.
    pub fn meaning(self) -> &'static str {
        match self.0 {
            8 | 46 => "the GPU stopped processing",
            13 => "a kernel raised an exception",
            31 => "a kernel touched an illegal address",
            43 => "a program's work was stopped",
            45 => "cleanup after another error",
            48 => "an uncorrectable memory error",
            62 => "its micro-controller halted",
            63 => "a memory row was marked for remapping",
            64 => "a memory row could not be remapped",
            68 => "the video decoder raised an exception",
            74 => "an NVLink error",
            79 => "it has fallen off the bus",
            92 => "many corrected memory errors",
            94 => "a contained memory error",
            95 => "an uncontained memory error",
            109 => "a context switch timed out",
            110 => "a security fault",
            119 => "its system processor timed out",
            120 => "its system processor failed",
            136 => "an NVLink could not be trained",
            140 => "an unrecovered memory error",
            143 => "it could not be initialised",
            154 => "the driver announces which recovery it needs",
            155 => "software reported an NVLink error",
            156 => "a part of it was retired",
            158 => "a fatal timeout",
            _ => "see NVIDIA's Xid catalog",
        }
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Xid(xid) => write!(f, "Xid {} ({})", xid.0, xid.meaning()),
            Self::UncorrectableMemoryError => write!(f, "an uncorrectable memory error"),
            Self::Lost => write!(f, "the driver cannot reach it, or asks for a reset"),
        }
    }
}
