//! Streams for transfers, which run beside a device's kernels.
//!
//! The buffers belong to the stream that computes, and events order the two: a transfer waits for the
//! work before it, and later work waits for the transfer when it first reads the result. No thread of
//! the host waits for either.
//!
//! A second stream of CubeCL's would not do. Each launch that reads the other stream's memory enters a
//! queue of eight, and the launching thread waits for the GPU when that is full.

#![allow(unsafe_code, reason = "the driver is a C library")]

use std::{
    cell::RefCell,
    collections::HashMap,
    iter,
    sync::{
        Arc,
        mpsc::{self, Receiver},
    },
};

use burn_backend::StreamId;
use cubecl::{
    client::Client,
    server::{BufferBinding, Handle},
};
use cubecl_server::stream::WriteScoped;
use cudarc::driver::{
    DriverError,
    result::{event, stream},
    sys::{CUevent, CUevent_flags, CUevent_wait_flags, CUresult, CUstream},
};

use super::stream::{Addresses, enqueue, flush, server};

/// A point in a stream's work.
pub(super) struct StreamEvent(CUevent);

// SAFETY: the driver lets any thread wait for an event, ask about it and destroy it.
unsafe impl Send for StreamEvent {}
// SAFETY: as above.
unsafe impl Sync for StreamEvent {}

impl StreamEvent {
    /// Marks the end of the work that is queued on the stream. Call it on the device's thread.
    pub fn record(stream: CUstream) -> Result<Self, DriverError> {
        // A thread that waits for it sleeps.
        let event = Self(event::create(CUevent_flags::CU_EVENT_BLOCKING_SYNC)?);
        // SAFETY: the event is new, and a device's streams never end.
        unsafe { event::record(event.0, stream) }.map(|()| event)
    }

    pub fn has_passed(&self) -> Result<bool, DriverError> {
        // SAFETY: the event lives as long as `self`.
        match unsafe { event::query(self.0) } {
            Err(DriverError(CUresult::CUDA_ERROR_NOT_READY)) => Ok(false),
            outcome => outcome.map(|()| true),
        }
    }

    /// Has the stream's later work wait for the event.
    fn precede(&self, stream: CUstream) -> Result<(), DriverError> {
        // SAFETY: the event lives as long as `self`, and a device's streams never end.
        unsafe { stream::wait_event(stream, self.0, CUevent_wait_flags::CU_EVENT_WAIT_DEFAULT) }
    }
}

impl Drop for StreamEvent {
    fn drop(&mut self) {
        // SAFETY: nothing else has the event. The driver keeps it for the streams that wait for it.
        let _ = unsafe { event::destroy(self.0) };
    }
}

/// The purposes for which a device has a stream of its own.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum SideStream {
    Collectives,
    Uploads,
    Downloads,
}

thread_local! {
    /// The side streams of the device that this thread serves.
    static STREAMS: RefCell<HashMap<SideStream, CUstream>> = RefCell::default();
}

/// The events around a transfer.
pub(super) struct Interval {
    pub start: StreamEvent,
    pub end: StreamEvent,
}

impl SideStream {
    /// Returns the side streams that have been created. Call it on the device's thread.
    pub fn all() -> Vec<CUstream> {
        STREAMS.with_borrow(|streams| streams.values().copied().collect())
    }

    fn get(self) -> Result<CUstream, DriverError> {
        if let Some(stream) = STREAMS.with_borrow(|streams| streams.get(&self).copied()) {
            return Ok(stream);
        }
        // NCCL's kernels are small, and other GPUs wait for them.
        let (_, highest) = stream::get_priority_range()?;
        let stream = stream::create_with_priority(stream::StreamKind::NonBlocking, highest)?;
        STREAMS.with_borrow_mut(|streams| streams.insert(self, stream));
        Ok(stream)
    }

    /// Like [`enqueue`], but `call` gets this stream, which first waits for the current stream's work so
    /// far. The buffers are the current stream's. `queued` is called once the transfer is queued.
    pub fn transfer(
        self,
        client: &Client,
        inputs: &[&Handle],
        output: Option<&Handle>,
        call: impl FnOnce(CUstream, Addresses) -> Result<(), String> + Send + 'static,
        queued: impl FnOnce(Arc<Interval>) + Send + 'static,
    ) -> InFlight {
        let (sender, interval) = mpsc::channel();
        enqueue(client, inputs, output, move |main, addresses| {
            let text = |error: DriverError| error.to_string();
            let side = self.get().map_err(text)?;
            let start = StreamEvent::record(main).map_err(text)?;
            start.precede(side).map_err(text)?;
            call(side, addresses)?;
            let end = StreamEvent::record(side).map_err(text)?;
            let interval = Arc::new(Interval { start, end });
            let _ = sender.send(interval.clone());
            queued(interval);
            Ok(())
        });
        let buffers = inputs.iter().copied().chain(output);
        InFlight {
            client: client.clone(),
            main: StreamId::current(),
            interval: Some(interval),
            buffers: buffers.map(|buffer| buffer.clone().binding()).collect(),
        }
    }
}

/// A transfer, which keeps its buffers from being freed or moved.
///
/// Dropping it has the main stream's later work wait for the transfer, and only then lets the buffers
/// go. No thread waits for that.
pub(super) struct InFlight {
    client: Client,
    main: StreamId,
    /// Yields nothing if the transfer could not be queued.
    interval: Option<Receiver<Arc<Interval>>>,
    buffers: Vec<BufferBinding>,
}

impl InFlight {
    /// Waits on this thread for the transfer to end, so that the main stream need not.
    pub fn wait(mut self) -> Result<(), String> {
        flush(&self.client);
        let interval = self.interval.take().and_then(|queued| queued.recv().ok());
        let interval = interval.ok_or("a transfer could not be queued")?;
        // SAFETY: the event lives as long as `interval`.
        unsafe { event::synchronize(interval.end.0) }.map_err(|error| error.to_string())
    }
}

impl Drop for InFlight {
    fn drop(&mut self) {
        let Some(queued) = self.interval.take() else {
            return;
        };
        let main = self.main;
        let buffers = std::mem::take(&mut self.buffers);
        server(&self.client).submit(move |server| {
            let streams = server.write_streams().resolve(main, iter::empty());
            if let (Ok(interval), Ok(mut streams)) = (queued.try_recv(), streams) {
                // This fails only on a GPU that has crashed, where all later work fails too.
                let _ = interval.end.precede(streams.current().sys);
            }
            drop(buffers);
        });
    }
}
