//! Ranks that are killed, stopped, cut off or signalled during a run.

use std::{
    fs::{self, File},
    os::unix::fs::MetadataExt,
    process::{Child, Command, ExitStatus},
    thread,
    time::{Duration, Instant},
};

use crate::cluster::*;

/// How long a host may be silent before the others give up.
const SILENT_SECONDS: u64 = 30;

/// A run on three hosts that would go on for hours.
struct Job {
    mpirun: Child,
    out: String,
    cluster: Cluster,
}

impl Job {
    /// Starts it with these parameters of Open MPI, and waits for its first checkpoint.
    fn start(parameters: &[(&str, &str)]) -> Self {
        let cluster = Cluster::new();
        let out = cluster.private("out");
        // Without --keep, it asks the disk for room for all its checkpoints.
        let args = finetune(&out, "--steps 100000 --save-every 1 --keep 2");
        let mut command = cluster.on_hosts(&args, THREE_HOSTS);
        for (name, value) in parameters {
            command.env(format!("OMPI_MCA_{name}"), value);
        }
        let log = File::create(cluster.shared("log")).unwrap();
        command.stdout(log.try_clone().unwrap()).stderr(log);
        let mpirun = command.spawn().unwrap();
        let mut job = Self {
            mpirun,
            out,
            cluster,
        };
        wait_until(600, "a checkpoint", || {
            assert_eq!(job.mpirun.try_wait().unwrap(), None, "{}", job.said());
            job.has_checkpoint()
        });
        job
    }

    fn has_checkpoint(&self) -> bool {
        let entries = fs::read_dir(format!("{}/checkpoints", self.out));
        entries.into_iter().flatten().flatten().any(|entry| {
            let name = entry.file_name().into_string().unwrap();
            name.strip_prefix("step-")
                .is_some_and(|step| step.parse::<u64>().is_ok())
        })
    }

    fn wait(&mut self) -> ExitStatus {
        wait_until(2 * SILENT_SECONDS, "the end of mpirun", || {
            self.mpirun.try_wait().unwrap().is_some()
        });
        self.mpirun.wait().unwrap()
    }

    fn said(&self) -> String {
        self.cluster.scratch.text("log")
    }

    fn steps(&self) -> usize {
        self.cluster.scratch.metrics(&self.out).len()
    }

    #[track_caller]
    fn assert_saved_first(&self) {
        assert_says(
            &self.said(),
            &format!("stopped after step {}, and saved", self.steps()),
        );
    }

    /// Takes one more step on these hosts, or in one process if there is only one.
    #[track_caller]
    fn assert_resumes(&self, devices: &[&str]) {
        let flags = format!("--steps {}", self.steps() + 1);
        let args = finetune(&self.out, &format!("{flags} --resume"));
        succeeds(&match devices {
            [devices] => self.cluster.in_one_process(&args, devices),
            _ => self.cluster.on_hosts(&args, devices),
        });
        self.cluster.assert_bits_of_cpu_3(&self.out, &flags);
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        let _ = self.mpirun.kill();
        let _ = self.mpirun.wait();
    }
}

#[track_caller]
fn wait_until(seconds: u64, what: &str, mut is_done: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(seconds);
    while !is_done() {
        assert!(Instant::now() < deadline, "waited in vain for {what}");
        thread::sleep(Duration::from_millis(50));
    }
}

fn shell(script: &str) -> String {
    succeeds(Command::new("sh").args(["-c", script]))
}

/// Returns the process of the host's rank, if that lives.
fn rank_on(host: &str) -> Option<u32> {
    let identity = |path: &str| fs::metadata(path).map(|file| (file.dev(), file.ino())).ok();
    let is_rank = |id: &&str| identity(&format!("/proc/{id}/exe")) == identity(BINARY);
    let processes = shell(&format!("ip netns pids {host}"));
    processes
        .split_whitespace()
        .find(is_rank)
        .map(|id| id.parse().unwrap())
}

fn signal(name: &str, process: u32) {
    shell(&format!("kill -s {name} {process}"));
}

/// Keeps `host1` off the bridge until it is dropped.
struct CutLink;

impl CutLink {
    fn new() -> Self {
        shell("ip -netns switch link set host1 nomaster");
        Self
    }
}

impl Drop for CutLink {
    fn drop(&mut self) {
        shell("ip -netns switch link set host1 master switch");
        // An ARP lookup from the time of the cut may still fail, and the next `mpirun` would wait for ever.
        shell("ip -all netns exec ip neighbour flush all");
    }
}

#[test]
fn a_killed_rank_ends_the_job_and_two_hosts_go_on() {
    let mut job = Job::start(&[]);
    signal("KILL", rank_on("host1").unwrap());
    assert!(!job.wait().success());
    assert_says(&job.said(), "rank 1 * on node host1");
    job.assert_resumes(&["cpu:1", "cpu:2"]);
}

#[test]
fn a_stopped_rank_ends_the_job_and_one_process_goes_on() {
    let mut job = Job::start(&[]);
    signal("STOP", rank_on("host2").unwrap());
    assert!(!job.wait().success());
    assert_says(
        &job.said(),
        &format!("has not heard from host2 (rank 2) for {SILENT_SECONDS} seconds"),
    );
    job.assert_resumes(&["cpu:3"]);
}

#[test]
fn a_rank_that_is_cut_off_ends_with_all_others() {
    let mut job = Job::start(&[]);
    let _cut = CutLink::new();
    wait_until(2 * SILENT_SECONDS, "the end of all ranks", || {
        thread::sleep(Duration::from_millis(500));
        ["host0", "host1", "host2"].map(rank_on) == [None; 3]
    });
    // mpirun would wait for its own daemon on that host.
    job.mpirun.kill().unwrap();
    job.wait();
    assert_says(
        &job.said(),
        &format!("has not heard from host1 (rank 1) for {SILENT_SECONDS} seconds"),
    );
    job.assert_resumes(&["cpu:3"]);
}

#[test]
fn with_keepalives_mpirun_ends_too() {
    let mut job = Job::start(&[
        ("oob_tcp_keepalive_time", "5"),
        ("oob_tcp_keepalive_intvl", "1"),
        ("oob_tcp_keepalive_probes", "3"),
    ]);
    let _cut = CutLink::new();
    assert!(!job.wait().success());
    assert_says(
        &job.said().replace('\n', " "),
        "lost communication*on node host1",
    );
}

#[test]
fn ctrl_c_saves_first_if_mpirun_waits_for_that() {
    let mut job = Job::start(&[("odls_base_sigkill_timeout", "10")]);
    signal("INT", job.mpirun.id());
    job.wait();
    job.assert_saved_first();
}

#[test]
fn a_warning_signal_to_all_ranks_saves_first() {
    let mut job = Job::start(&[]);
    signal("USR1", job.mpirun.id());
    assert_eq!(
        job.wait().code(),
        Some(128 + libc::SIGUSR1),
        "{}",
        job.said()
    );
    job.assert_saved_first();
    job.assert_resumes(THREE_HOSTS);
}
