// Uses the plugin in the way that argv[2] names, closes it, and then forks and exits.
#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

int main(int argc, char **argv) {
  void *plugin = argc == 3 ? dlopen(argv[1], RTLD_NOW) : NULL, *error = NULL;
  if (!plugin) return 2;
  void *(*use)(void *) = (void *(*)(void *))dlsym(plugin, "join_and_leave");
  pthread_t thread;
  if (strcmp(argv[2], "here") == 0) error = use(NULL);
  if (strcmp(argv[2], "in_a_thread") == 0)
    if (pthread_create(&thread, NULL, use, NULL) || pthread_join(thread, &error)) return 3;
  if (error || dlclose(plugin)) return 4;
  int status;
  if (fork() == 0) exit(0);
  return wait(&status) < 0 || status != 0;
}
