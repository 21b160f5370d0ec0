//! The controller's state stores: one suite for both, and then what only etcd has.

mod access;
mod both;
mod election;
mod etcd_keys;
mod formats;
mod rig;
