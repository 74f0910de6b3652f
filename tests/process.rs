//! What a mesh does to its process: threads, descriptors, sockets and memory. They are read from
//! `/proc`, and one test runs at a time.
#![cfg(target_os = "linux")]

use std::{
    collections::BTreeSet,
    fs,
    net::{Ipv4Addr, TcpStream},
    sync::{Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use burn::{
    module::Param,
    nn::Initializer,
    prelude::*,
    store::{BurnpackStore, ModuleSnapshot, SafetensorsStore},
};
use burn_shard::{
    Checkpoint, Checkpoints, Consolidation, Mesh, NamedParams, Offload, Snapshot, WeightFiles,
    download, upload,
};

fn alone() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    TURN.lock().unwrap_or_else(PoisonError::into_inner)
}

fn descriptors() -> Vec<String> {
    let entries = fs::read_dir("/proc/self/fd").unwrap().flatten();
    let targets = entries.filter_map(|entry| fs::read_link(entry.path()).ok());
    targets.map(|target| target.display().to_string()).collect()
}

/// The addresses in one of the kernel's socket tables that this process has bound, with their state.
fn own_sockets(table: &str) -> BTreeSet<(String, String)> {
    let own = descriptors();
    let table = fs::read_to_string(format!("/proc/self/net/{table}")).unwrap_or_default();
    let rows = table
        .lines()
        .skip(1)
        .map(|row| row.split_whitespace().collect::<Vec<_>>());
    rows.filter(|row| own.contains(&format!("socket:[{}]", row[9])))
        .map(|row| (row[1].to_owned(), row[3].to_owned()))
        .collect()
}

fn peak_resident_kib() -> u64 {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let line = status
        .lines()
        .find(|line| line.starts_with("VmHWM"))
        .unwrap();
    line.split_whitespace().nth(1).unwrap().parse().unwrap()
}

/// The result of `work`, and how far it raised the resident memory at its peak.
fn with_growth_kib<T>(work: impl FnOnce() -> T) -> (T, u64) {
    // This starts the peak afresh.
    fs::write("/proc/self/clear_refs", "5").unwrap();
    let before = peak_resident_kib();
    (work(), peak_resident_kib().saturating_sub(before))
}

fn use_mesh(members: usize) {
    let mesh = Mesh::cpu(members).unwrap();
    let x = mesh.split(Tensor::<2>::ones([300, 100], &mesh.device()));
    assert_eq!(x.sum().into_scalar::<f32>(), 30_000.0);
}

/// Each device that Burn has connected polls in a thread of its own, so bounding the threads bounds
/// the CPU that an idle process uses.
#[test]
fn two_hundred_meshes_need_no_more_threads_or_descriptors_than_four() {
    let _alone = alone();
    let count = || {
        [
            fs::read_dir("/proc/self/task").unwrap().count(),
            descriptors().len(),
        ]
    };
    (1..=4).for_each(use_mesh);
    let [threads, files] = count();
    (0..200).for_each(|index| use_mesh(index % 4 + 1));
    let [threads_after, files_after] = count();
    // The test harness may start its next thread meanwhile.
    assert!(
        threads_after <= threads + 2,
        "{threads} threads became {threads_after}"
    );
    assert_eq!(files_after, files);
}

#[test]
fn a_mesh_listens_on_loopback_only_and_lets_nobody_else_in() {
    const LISTENING: &str = "0A";
    let _alone = alone();
    let before = own_sockets("tcp");
    let mesh = Mesh::cpu(9).unwrap();
    for table in ["tcp6", "udp", "udp6"] {
        assert_eq!(own_sockets(table), BTreeSet::new());
    }
    let sockets = &own_sockets("tcp") - &before;
    let listeners: Vec<_> = sockets
        .iter()
        .filter(|(_, state)| state == LISTENING)
        .collect();
    assert!(!listeners.is_empty());

    for (address, _) in listeners {
        let (host, port) = address.split_once(':').unwrap();
        let host = Ipv4Addr::from(u32::from_str_radix(host, 16).unwrap().to_ne_bytes());
        assert_eq!(host, Ipv4Addr::LOCALHOST);
        let address = (host, u16::from_str_radix(port, 16).unwrap()).into();
        assert!(TcpStream::connect_timeout(&address, Duration::from_millis(300)).is_err());
    }
    let ones = Tensor::<1>::ones([5], &mesh.device());
    assert_eq!(ones.sum().into_scalar::<f32>(), 5.0);
}

#[test]
fn burns_own_transfers_of_more_than_a_gibibyte_leave_the_mesh_usable() {
    const LEN: usize = (1 << 28) + 3;
    let _alone = alone();
    let (three, two) = (Mesh::cpu(3).unwrap(), Mesh::cpu(2).unwrap());
    let mut values = vec![0.0f32; LEN];
    (values[0], values[LEN - 1]) = (1.0, 2.0);
    let tensor = Tensor::<1>::from_data(TensorData::new(values, [LEN]), &three.device());
    let tensor = tensor.to_device(&two.device());
    assert_eq!(tensor.clone().sum().into_scalar::<f32>(), 3.0);

    let error = tensor.clone().try_into_data().unwrap_err();
    assert!(
        error.to_string().contains("burn_shard::download"),
        "{error}"
    );
    let data = download(&tensor).unwrap();
    assert_eq!(data.as_slice::<f32>().unwrap()[LEN - 1], 2.0);
}

#[test]
fn a_weight_of_more_than_a_gibibyte_is_moved_saved_consolidated_and_loaded() {
    const SHAPE: [usize; 2] = [16_387, 16_384];
    let _alone = alone();
    let (three, two) = (Mesh::cpu(3).unwrap(), Mesh::cpu(2).unwrap());
    let marks = [0, 5463 * SHAPE[1] + 7, SHAPE[0] * SHAPE[1] - 1];
    let mut values = vec![0.0f32; SHAPE[0] * SHAPE[1]];
    for (index, mark) in marks.into_iter().zip([1.0, 2.0, 4.0]) {
        values[index] = mark;
    }
    assert!(size_of_val(values.as_slice()) > 1 << 30);

    let weight = upload::<2>(TensorData::new(values, SHAPE), &three.device()).unwrap();
    let mut weight = two.shard(Param::from_tensor(weight)).unwrap();
    let folder = tempfile::tempdir().unwrap();
    let saved = Checkpoints::new(folder.path()).write(1, Snapshot::of(&weight).unwrap());
    let checkpoint = Checkpoint::open(saved.unwrap()).unwrap();

    // deepspeedai/DeepSpeed#4025: consolidation needed more memory than the model.
    let consolidate = || checkpoint.consolidate(folder.path().join("out"), Consolidation::new());
    let (consolidated, grown) = with_growth_kib(consolidate);
    consolidated.unwrap();
    assert!(grown < 32 * 1024);

    weight.edit_param("", |old: Tensor<2>| old * 0.0).unwrap();
    checkpoint.load_weights(&mut weight).unwrap();
    let weight = weight.val();
    assert_eq!(weight.clone().sum().into_scalar::<f32>(), 7.0);
    let data = download(&weight).unwrap();
    assert_eq!(
        marks.map(|index| data.as_slice::<f32>().unwrap()[index]),
        [1.0, 2.0, 4.0]
    );
}

/// A large model's embedding can be a third of all that a quantized run holds.
#[test]
fn a_weight_is_copied_once_onto_a_mesh_and_never_for_a_save() {
    const SHAPE: [usize; 2] = [8_192, 8_192];
    const WEIGHT_KIB: u64 = 256 * 1024;
    let _alone = alone();
    for device in [Mesh::cpu(3).unwrap().device(), Device::flex()] {
        let data = TensorData::new(vec![1.0f32; SHAPE[0] * SHAPE[1]], SHAPE);
        let (weight, grown) = with_growth_kib(|| {
            let weight = Param::from_tensor(upload::<2>(data, &device).unwrap());
            assert_eq!(weight.val().max().into_scalar::<f32>(), 1.0);
            weight
        });
        assert!(grown < WEIGHT_KIB * 9 / 8, "the upload took {grown} KiB");

        let folder = tempfile::tempdir().unwrap();
        let save = || Checkpoints::new(folder.path()).write(1, Snapshot::of(&weight).unwrap());
        let (saved, grown) = with_growth_kib(save);
        saved.unwrap();
        assert!(grown < WEIGHT_KIB / 8, "the save took {grown} KiB");
    }
}

/// The mesh keeps its shards on the disk, so all that the process gains is what the load itself holds.
#[test]
fn loading_weights_never_holds_the_model_on_the_host() {
    const MODEL_KIB: u64 = 512 * 1024;
    let _alone = alone();
    // They share one tensor, or the allocator would keep memory in which a load could hide.
    let ones = Tensor::<2>::ones([512, 512], &Device::flex());
    let saved = Vec::from_iter((0..512).map(|_| Param::from_tensor(ones.clone())));
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let paths = ["model.bpk", "model.safetensors"].map(|name| folder.path().join(name));
    saved
        .save_into(&mut BurnpackStore::from_file(&paths[0]))
        .unwrap();
    saved
        .save_into(&mut SafetensorsStore::from_file(&paths[1]))
        .unwrap();

    for path in paths {
        let offload = Offload::Folder(folder.path().into());
        let mesh = Mesh::cpu(3).unwrap().with_offload(offload).unwrap();
        let lazy = |_| Initializer::Zeros.init([512, 512], &mesh.device());
        let mut model: Vec<Param<Tensor<2>>> = (0..512).map(lazy).collect();
        let (_, grown) =
            with_growth_kib(|| WeightFiles::open(&path).unwrap().load(&mut model).unwrap());
        assert!(grown < MODEL_KIB / 4, "{path:?} took {grown} KiB");
        assert_eq!(model[511].val().mean().into_scalar::<f32>(), 1.0);
    }
}
