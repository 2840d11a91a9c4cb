pcoord_cases(loader SOURCES ../pool/puppet.c sampler.c descriptor.c ranges.c streams.c steps.c
             fields.c fields_worker.c VARIANTS threads processes inline)

add_library(fields_plugin MODULE fields_worker.c)
target_link_libraries(fields_plugin PRIVATE pcoord::pcoord)
add_dependencies(test_loader fields_plugin)
target_compile_definitions(test_loader PRIVATE PLUGIN="$<TARGET_FILE:fields_plugin>")

pcoord_example(loader.c)
pcoord_test(example.loader example_loader)
