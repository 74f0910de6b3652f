//! Messages of any length over MPI, with calls that never wait.
//!
//! The `mpi` crate's requests borrow their buffers for a scope, where these own theirs until MPI is done.

#![expect(unsafe_code, reason = "MPI is a C library")]

use std::{collections::VecDeque, mem, ptr};

use burn_shard_backend::Message;
use mpi::{
    ffi::{self, MPI_Request},
    topology::SimpleCommunicator,
    traits::{AsRaw, Communicator, Equivalence, Source},
};

/// MPI counts in `i32`. Each chunk is also a sign of life, so it must not take long on a slow link.
const CHUNK_BYTES: usize = 4 << 20;

/// The messages that are on their way to and from one other rank. They keep their order.
pub(super) struct Wire {
    peer: i32,
    leaving: VecDeque<(MPI_Request, Message)>,
    /// The chunk that is being written behind the end of `message`.
    arriving: Option<ArrivingChunk>,
    message: Vec<u8>,
}

struct ArrivingChunk {
    request: MPI_Request,
    len: usize,
    /// Twice its message's kind, and 1 more for the last chunk.
    tag: i32,
}

pub(super) enum WireEvent {
    Nothing,
    Chunk,
    Message { kind: usize, bytes: Vec<u8> },
}

impl Wire {
    pub fn new(peer: usize) -> Self {
        Self {
            peer: peer as i32,
            leaving: VecDeque::new(),
            arriving: None,
            message: Vec::new(),
        }
    }

    pub fn send(&mut self, kind: usize, message: Message) {
        let last = message.len().saturating_sub(1) / CHUNK_BYTES;
        for index in 0..=last {
            let chunk = &message[index * CHUNK_BYTES..message.len().min((index + 1) * CHUNK_BYTES)];
            let tag = 2 * kind as i32 + i32::from(index == last);
            // SAFETY: `leaving` keeps the bytes, which nobody can change, until the request is done.
            let request = unsafe {
                let mut request = ffi::RSMPI_REQUEST_NULL;
                ffi::MPI_Isend(
                    chunk.as_ptr().cast(),
                    chunk.len() as i32,
                    ffi::RSMPI_UINT8_T,
                    self.peer,
                    tag,
                    SimpleCommunicator::world().as_raw(),
                    &raw mut request,
                );
                request
            };
            self.leaving.push_back((request, message.clone()));
        }
    }

    /// Moves what is being sent along, and says whether all has left.
    pub fn has_sent_all(&mut self) -> bool {
        while (self.leaving.pop_front_if(|(request, _)| is_done(request))).is_some() {}
        self.leaving.is_empty()
    }

    pub fn is_receiving(&self) -> bool {
        self.arriving.is_some()
    }

    pub fn receive(&mut self) -> WireEvent {
        if self.arriving.is_none() {
            self.arriving = self.begin_chunk();
        }
        let Some(chunk) = self.arriving.take_if(|chunk| is_done(&mut chunk.request)) else {
            return WireEvent::Nothing;
        };
        // SAFETY: MPI has filled these bytes, which were reserved.
        unsafe { self.message.set_len(self.message.len() + chunk.len) };
        if chunk.tag % 2 == 0 {
            return WireEvent::Chunk;
        }
        WireEvent::Message {
            kind: chunk.tag as usize / 2,
            bytes: mem::take(&mut self.message),
        }
    }

    fn begin_chunk(&mut self) -> Option<ArrivingChunk> {
        let world = SimpleCommunicator::world();
        let status = world.process_at_rank(self.peer).immediate_probe()?;
        let len = status.count(u8::equivalent_datatype());
        let tag = status.tag();
        self.message.reserve(len as usize);
        // SAFETY: the room is reserved, and `message` is left alone until the request is done. Only this
        // thread receives, so the chunk is the one that was probed.
        let request = unsafe {
            let mut request = ffi::RSMPI_REQUEST_NULL;
            ffi::MPI_Irecv(
                self.message.spare_capacity_mut().as_mut_ptr().cast(),
                len,
                ffi::RSMPI_UINT8_T,
                self.peer,
                tag,
                world.as_raw(),
                &raw mut request,
            );
            request
        };
        Some(ArrivingChunk {
            request,
            len: len as usize,
            tag,
        })
    }
}

impl Drop for Wire {
    fn drop(&mut self) {
        // Only a panic drops a wire that is at work, and MPI may still use its buffers.
        if self.is_receiving() || !self.leaving.is_empty() {
            mem::forget((mem::take(&mut self.leaving), mem::take(&mut self.message)));
        }
    }
}

fn is_done(request: &mut MPI_Request) -> bool {
    let mut is_done = 0;
    // SAFETY: the request is live, since one that is done is never asked again.
    unsafe {
        ffi::MPI_Test(
            ptr::from_mut(request),
            &raw mut is_done,
            ffi::RSMPI_STATUS_IGNORE,
        )
    };
    is_done != 0
}
