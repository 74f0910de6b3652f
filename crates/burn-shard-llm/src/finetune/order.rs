use rand::{Rng, SeedableRng, rngs::Xoshiro256PlusPlus};

use super::Finetune;
use crate::Error;

/// The rows of each step: consecutive runs of one pass over the data after another.
pub(super) struct Order {
    batch_size: usize,
    /// Rows in the whole run. When it counts epochs, the last step may be short.
    total: usize,
    taken: usize,
    pass: Vec<usize>,
    /// A named generator and a sort, so that a seed means the same in every version of `rand`.
    shuffler: Option<Xoshiro256PlusPlus>,
}

impl Order {
    pub fn new(settings: &Finetune, rows: usize) -> Result<Self, Error> {
        let total = match settings.steps {
            Some(steps) => steps.checked_mul(settings.batch_size),
            None => settings.epochs.unwrap_or(1).checked_mul(rows),
        };
        Ok(Self {
            batch_size: settings.batch_size,
            total: total.ok_or_else(|| Error::Setting("the run is too long to count".into()))?,
            taken: 0,
            pass: (0..rows).collect(),
            shuffler: (settings.shuffle).then(|| Xoshiro256PlusPlus::seed_from_u64(settings.seed)),
        })
    }

    pub fn steps(&self) -> usize {
        self.total.div_ceil(self.batch_size)
    }

    fn next_row(&mut self) -> usize {
        let position = self.taken % self.pass.len();
        if let (0, Some(shuffler)) = (position, &mut self.shuffler) {
            let mut keyed: Vec<_> = (0..self.pass.len())
                .map(|row| (shuffler.next_u64(), row))
                .collect();
            keyed.sort_unstable();
            self.pass = keyed.into_iter().map(|(_, row)| row).collect();
        }
        self.taken += 1;
        self.pass[position]
    }
}

impl Iterator for Order {
    type Item = Vec<usize>;

    fn next(&mut self) -> Option<Vec<usize>> {
        let count = self.batch_size.min(self.total - self.taken);
        (count > 0).then(|| (0..count).map(|_| self.next_row()).collect())
    }
}
