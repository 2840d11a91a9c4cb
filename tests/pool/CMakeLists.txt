pcoord_cases(pool SOURCES puppet.c results.c limits.c lifetime.c VARIANTS threads processes inline)
pcoord_cases(pool_hot_path SOURCES puppet.c hot_path.c VARIANTS threads processes inline)
pcoord_cases(pool_parallel SOURCES puppet.c parallel.c VARIANTS threads processes)
pcoord_cases(pool_processes SOURCES puppet.c deaths.c surroundings.c)
set_tests_properties(pool_processes.ten_thousand_kills_lose_double_and_tear_nothing
                     PROPERTIES TIMEOUT 600)
pcoord_cases(pool_sizes SOURCES puppet.c ../loader/sampler.c sizes.c VARIANTS threads processes)
set_tests_properties(pool_sizes.a_pool_has_1024_workers.threads
                     pool_sizes.a_pool_has_1024_workers.processes PROPERTIES SKIP_RETURN_CODE 77)

add_library(pool_plugin MODULE plugin.c)
target_link_libraries(pool_plugin PRIVATE pcoord::pcoord)
add_dependencies(test_pool pool_plugin)
target_compile_definitions(test_pool PRIVATE PLUGIN="$<TARGET_FILE:pool_plugin>")

pcoord_example(pool.c)
pcoord_test(example.pool example_pool)
