pcoord_cases(hosts
  SOURCES ../process/helpers.c parts.c hosts.c
  VARIANTS store job checkpoint threads processes loader process group local_bus tcp_bus
           shm_channel tcp_channel unity)
pcoord_cases(large SOURCES ../process/helpers.c large.c)
set_tests_properties(large.the_deepest_loader PROPERTIES TIMEOUT 300)

add_library(static_plugin MODULE plugin.c)
target_link_libraries(static_plugin PRIVATE pcoord::static)
add_executable(plugin_host plugin_host.c)
target_link_libraries(plugin_host PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
foreach(use unused here in_a_thread)
  pcoord_test(plugin.closed_${use} plugin_host $<TARGET_FILE:static_plugin> ${use})
  pcoord_add_test(NAME plugin.closed_${use}_by_a_rank RANKS 1
    COMMAND plugin_host $<TARGET_FILE:static_plugin> ${use})
endforeach()

pcoord_cases(forks SOURCES forks.c VARIANTS store shm_bus tcp_bus shm_channel tcp_channel)
pcoord_cases(forked_rank SOURCES forked_rank.c)
