//! Generates the C header for `build.rs`. cbindgen lists all constants, then all types, then all
//! functions; readers look things up by part, so its declarations are regrouped here.

/// Each part, with the names that belong to it, less "pcoord_". A part uses only earlier ones.
const PARTS: &[(&str, &[&str])] = &[
    ("Status and errors", &["forever", "ok", "done", "err_", "status", "version", "last_", "fail"]),
    ("Logging", &["log_"]),
    ("Server: hosts a store", &["server_"]),
    ("Store: keys, queues and collectives", &["store_", "buffer", "no_color", "reduce_", "type_"]),
    ("Watch: changes to keys", &["watch_", "change_", "store_watch"]),
    ("Job: this process as one rank", &["job_", "no_rank", "no_step", "verdict_"]),
    ("Checkpoint: in memory, on a second node and on disk", &["checkpoint_"]),
    ("Workers: run in a pool or as a child", &["task_", "worker_", "register", "dispatch"]),
    ("Pool", &["pool_", "result_", "bottleneck_"]),
    (
        "Loader: epochs of batches",
        &[
            "loader_",
            "source_",
            "batch_",
            "bad_",
            "sampler_",
            "tokens_",
            "delimiter_",
            "dataset_",
            "field_",
        ],
    ),
    ("Process", &["process_", "spawn_", "exit_", "stdio_"]),
    ("Group: the ranks of a job, as children", &["group_", "rank_", "restart_"]),
    ("Bus: named events between ranks", &["bus_", "event_"]),
    ("Channel: a trainer and a simulator in lock step", &["channel_"]),
    ("Unity: ML-Agents environments", &["unity_"]),
];

pub fn generate() -> String {
    let mut config = cbindgen::Config::from_file("cbindgen.toml").expect("cbindgen.toml is valid");
    let mut header = config.header.take().expect("cbindgen.toml has a header");
    let trailer = config.trailer.take().expect("cbindgen.toml has a trailer");
    let mut listing = Vec::new();
    cbindgen::Builder::new()
        .with_config(config)
        .with_src("src/ffi/mod.rs")
        .generate()
        .expect("src/ffi can be expressed in C")
        .write(&mut listing);
    let listing = String::from_utf8(listing).expect("cbindgen writes UTF-8");

    let mut parts = vec![String::new(); PARTS.len()];
    for declaration in listing.trim().split("\n\n") {
        let name = declared_name(declaration);
        // The last that matches, so that a part can claim a function of an earlier one's handle.
        let part = PARTS.iter().rposition(|(_, names)| names.iter().any(|it| name.starts_with(it)));
        let part = part.unwrap_or_else(|| panic!("add pcoord_{name} to PARTS in {}", file!()));
        parts[part] += &format!("\n{}\n", without_struct_tags(declaration));
    }
    for ((title, _), declarations) in PARTS.iter().zip(parts) {
        header += &format!("\n// ---- {title} ----\n{declarations}");
    }
    header + "\n" + &trailer
}

/// In lower case, less "pcoord_".
fn declared_name(declaration: &str) -> String {
    let code = declaration.lines().find(|line| !line.starts_with("//")).expect("a declaration");
    let code = code.to_lowercase();
    // A function's name follows its return type, which may be one of ours too.
    let before_arguments = code.split('(').next().unwrap_or_default();
    before_arguments.rsplit("pcoord_").next().unwrap_or_default().to_owned()
}

/// Every struct has a typedef, so only its definition needs the tag.
fn without_struct_tags(declaration: &str) -> String {
    declaration
        .replace("struct pcoord_", "pcoord_")
        .replace("typedef pcoord_", "typedef struct pcoord_")
}
