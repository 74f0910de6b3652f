//! Drawing the same random numbers again, for a block that is recomputed. Other threads may draw in
//! between, so the place of each draw is noted, for the stream that asks alone.

use std::sync::Arc;

use burn_ir::OperationIr;
use burn_shard_kernels::MemberBackend;
use burn_std::id::StreamId;
use parking_lot::Mutex;

use super::Engine;
use crate::{
    random::Generator,
    rules::{self, Rule},
};

/// Where the generator stood at each of a block's draws. Its clones are the same tape.
#[derive(Clone, Debug, Default)]
pub struct Tape(Arc<Mutex<Vec<Generator>>>);

/// What becomes of a stream's draws from now on.
#[derive(Debug)]
pub enum Taping {
    /// They are added to the tape.
    Record(Tape),
    /// They repeat the tape's, and leave the generator alone.
    Replay(Tape),
    /// Ends the latest of those two.
    End,
}

/// One level of nested blocks.
pub(super) enum Reel {
    Recording(Tape),
    Replaying(std::vec::IntoIter<Generator>),
}

impl<B: MemberBackend> Engine<B> {
    pub fn set_taping(&mut self, taping: Taping) {
        let stream = StreamId::current();
        let reels = self.reels.entry(stream).or_default();
        match taping {
            Taping::Record(tape) => reels.push(Reel::Recording(tape)),
            Taping::Replay(tape) => reels.push(Reel::Replaying(tape.0.lock().clone().into_iter())),
            Taping::End => drop(reels.pop()),
        }
        if reels.is_empty() {
            self.reels.remove(&stream);
        }
    }

    /// [`Engine::register`] for an op of the current stream.
    pub fn register_taped(&mut self, op: OperationIr) {
        let reels = self.reels.get_mut(&StreamId::current());
        let Some(reels) = reels.filter(|_| is_draw(&op)) else {
            return self.register(op);
        };
        let mut recordings = Vec::new();
        let mut replayed = None;
        for reel in reels.iter_mut().rev() {
            match reel {
                Reel::Recording(tape) => recordings.push(tape),
                Reel::Replaying(places) => {
                    replayed = places.next();
                    break;
                }
            }
        }
        let own = self.keys;
        for tape in recordings {
            tape.0.lock().push(replayed.unwrap_or(own));
        }
        let Some(replayed) = replayed else {
            return self.register(op);
        };
        self.set_generator(replayed);
        self.register(op);
        self.set_generator(own);
    }
}

fn is_draw(op: &OperationIr) -> bool {
    // No draw has an input, which spares nearly every op a second look-up of its rule.
    op.inputs().next().is_none()
        && !matches!(op, OperationIr::Init(_) | OperationIr::Drop(_))
        && rules::lookup(op).rule == Rule::Random
}
