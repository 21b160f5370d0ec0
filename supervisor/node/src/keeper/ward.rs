//! What a keeper keeps: a tree of processes, or a container.

use std::future::pending;
use std::os::fd::OwnedFd;

use rustix::process::Signal;

use super::protocol::{Charge, Ending};
use super::tree::Tree;
use crate::container::Container;

pub(super) enum Ward {
    Tree(Tree),
    Container(Container),
}

pub(crate) enum News {
    /// A container runs at last.
    Started { pid: u32, ancestor: u32 },
    /// `root` is set the one time that the rank itself has ended.
    Reaped { root: Option<Ending>, is_gone: bool },
}

impl Ward {
    pub fn start(charge: &Charge, pipes: [OwnedFd; 2]) -> Result<Self, String> {
        match &charge.container {
            Some(recipe) => Container::start(recipe.clone(), pipes).map(Self::Container),
            None => Tree::spawn(charge, pipes).map(Self::Tree),
        }
    }

    /// A container's comes as news.
    pub fn pid(&self) -> Option<u32> {
        if let Self::Tree(tree) = self { Some(tree.root) } else { None }
    }

    pub fn terminate(&mut self) {
        match self {
            // A stopped process would sit on its SIGTERM.
            Self::Tree(tree) => {
                [Signal::TERM, Signal::CONT].into_iter().for_each(|it| tree.signal(it))
            }
            Self::Container(container) => container.terminate(),
        }
    }

    pub fn kill(&mut self) {
        match self {
            Self::Tree(tree) => tree.signal(Signal::KILL),
            Self::Container(container) => container.kill(),
        }
    }

    /// Whether we signalled it before anything else had felled it.
    pub fn was_ordered(&self) -> bool {
        match self {
            Self::Tree(tree) => tree.was_ordered,
            Self::Container(container) => container.was_ordered(),
        }
    }

    /// Safe to cancel.
    pub async fn news(ward: &mut Option<Self>) -> News {
        match ward {
            Some(Self::Tree(tree)) => tree.news().await,
            Some(Self::Container(container)) => container.news().await,
            None => pending().await,
        }
    }
}
