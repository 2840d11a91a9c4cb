pcoord_example(store.c)
pcoord_test(example.store example_store)

# Each of these runs over the same-host socket, and over TCP.
pcoord_cases(store SOURCES rig.c keys.c collectives.c failures.c watches.c VARIANTS local tcp)
pcoord_cases(store_network SOURCES rig.c connecting.c strangers.c)
pcoord_cases(store_sizes SOURCES rig.c sizes.c)
set_tests_properties(store_sizes.at_most_a_key_has_1_mib_and_a_value_1_gib
                     store_sizes.by_default_a_server_holds_2_gib PROPERTIES RESOURCE_LOCK memory)

pcoord_test(store.commands bash "${CMAKE_CURRENT_SOURCE_DIR}/commands.sh" $<TARGET_FILE:pcoord::cli>)
