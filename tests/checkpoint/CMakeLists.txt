add_executable(saver saver.c)
target_compile_definitions(saver PRIVATE _GNU_SOURCE)
target_link_libraries(saver PRIVATE pcoord::pcoord)

add_library(faulty_disk MODULE disk.c)
target_compile_definitions(faulty_disk PRIVATE _GNU_SOURCE)
# It is preloaded into programs that may have no sanitizer.
target_compile_options(faulty_disk PRIVATE -fno-sanitize=all)
target_link_libraries(faulty_disk PRIVATE ${CMAKE_DL_LIBS})
set_target_properties(faulty_disk PROPERTIES LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/lib")

pcoord_cases(checkpoint SOURCES ../process/helpers.c handles.c)
foreach(topic one_node nodes disk no_launcher)
  pcoord_python_cases(checkpoint test_${topic}.py)
endforeach()
pcoord_python_cases(checkpoint kills.py)
