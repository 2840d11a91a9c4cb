pcoord_cases(tokens SOURCES ../process/helpers.c hosts.c)

add_executable(token_dump dump.cpp)
target_link_libraries(token_dump PRIVATE pcoord::pcoord)
pcoord_python_cases(tokens test_samples.py)
pcoord_python_cases(tokens test_bad_files.py)
