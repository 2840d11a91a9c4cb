pcoord_example(store.c)
pcoord_test(example.store example_store)

# Each of these runs over the same-host socket, and over TCP.
pcoord_cases(store SOURCES rig.c keys.c collectives.c failures.c watches.c VARIANTS local tcp)
pcoord_cases(store_network SOURCES rig.c connecting.c strangers.c)
pcoord_cases(store_sizes SOURCES rig.c sizes.c)

pcoord_test(store.commands bash "${CMAKE_CURRENT_SOURCE_DIR}/commands.sh" $<TARGET_FILE:pcoord::cli>)
