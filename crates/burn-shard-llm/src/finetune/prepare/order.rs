use rand::{Rng, SeedableRng, rngs::Xoshiro256PlusPlus};

use crate::{
    Error, Setting,
    finetune::settings::{Length, RunRecipe},
};

/// The rows of each step: consecutive runs of one pass over the data after another.
pub(crate) struct Order {
    batch_size: usize,
    steps: usize,
    /// Rows in the whole run. When it counts epochs, the last step may be short.
    total: usize,
    taken: usize,
    pass: Vec<usize>,
    /// A named generator and a sort, so that a seed means the same in every version of `rand`.
    shuffler: Option<Xoshiro256PlusPlus>,
}

impl Order {
    /// Returns the order that follows `done` steps, which took `taken` rows.
    pub fn new(recipe: &RunRecipe, rows: usize, done: usize, taken: usize) -> Result<Self, Error> {
        let batch_size = recipe.batch_size;
        let (setting, total) = match recipe.length {
            Length::Steps(steps) => {
                let left = (steps as i128 - done as i128) * batch_size as i128;
                (Setting::Steps, taken as i128 + left)
            }
            Length::Epochs(epochs) => (Setting::Epochs, epochs as i128 * rows as i128),
        };
        if total < taken as i128 {
            let problem = format!("the checkpoint of step {done} is past the end of this run");
            return Err(setting.refuse(problem));
        }
        let total =
            usize::try_from(total).map_err(|_| setting.refuse("the run is too long to count"))?;
        let shuffler = Xoshiro256PlusPlus::seed_from_u64(recipe.seed);
        let mut order = Self {
            batch_size,
            steps: done + (total - taken).div_ceil(batch_size),
            total,
            taken: 0,
            pass: (0..rows).collect(),
            shuffler: recipe.shuffle.then_some(shuffler),
        };
        while order.taken < taken {
            order.next_row();
        }
        Ok(order)
    }

    /// The number of the last step.
    pub fn steps(&self) -> usize {
        self.steps
    }

    pub fn taken(&self) -> usize {
        self.taken
    }

    pub fn next_rows(&mut self) -> Vec<usize> {
        let count = self.batch_size.min(self.total - self.taken);
        (0..count).map(|_| self.next_row()).collect()
    }

    fn next_row(&mut self) -> usize {
        let position = self.taken % self.pass.len();
        if let (0, Some(shuffler)) = (position, &mut self.shuffler) {
            let with_key = |row| (shuffler.next_u64(), row);
            let mut keyed = Vec::from_iter((0..self.pass.len()).map(with_key));
            keyed.sort_unstable();
            self.pass = keyed.into_iter().map(|(_, row)| row).collect();
        }
        self.taken += 1;
        self.pass[position]
    }
}
