//! A module's training flags, which say whether a batch norm updates its statistics, or dropout drops.

use burn::module::{self, Module, Param};

pub(crate) struct Flag {
    pub name: String,
    pub(super) param: Param<module::Flag>,
}

impl Flag {
    /// Whether it is on in training. After `valid`, every flag is off for the time being.
    pub fn is_on(&self) -> bool {
        self.param.clone().train().val().is_enabled()
    }

    pub fn turn(&mut self, on: bool) {
        if self.is_on() != on {
            self.param = self.param.clone().with_value(on);
        }
    }
}
