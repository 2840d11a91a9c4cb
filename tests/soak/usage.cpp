#include "usage.hpp"

#include <dirent.h>
#include <unistd.h>

#include <fstream>
#include <utility>

#include "common.hpp"

std::vector<std::string> names_in(const std::string &folder) {
  std::vector<std::string> names;
  DIR *entries = opendir(folder.c_str());
  if (!entries) return names;
  while (const dirent *entry = readdir(entries)) {
    std::string name = entry->d_name;
    if (name != "." && name != "..") names.push_back(name);
  }
  closedir(entries);
  return names;
}

Usage usage_of(pid_t pid) {
  Usage usage;
  const std::string folder = text("/proc/%d/", pid);
  for (const std::string &fd : names_in(folder + "fd")) {
    char target[16] = "";
    if (readlink((folder + "fd/" + fd).c_str(), target, sizeof target - 1) < 0) continue;
    usage.descriptors++;
    usage.sockets += starts_with(target, "socket:");
  }
  std::string line;
  for (std::ifstream maps(folder + "maps"); std::getline(maps, line);) {
    // A child's report page is held as a descriptor until it is first read, and then as a mapping.
    if (contains(line, "pcoord-report")) {
      usage.descriptors++;
      continue;
    }
    usage.mappings++;
    usage.shared_mappings += line[line.find(' ') + 4] == 's';
  }
  // A rank's marks fill a ring of a fixed size in that page's file, which would pass for growth.
  bool is_report = false;
  for (std::ifstream details(folder + "smaps"); std::getline(details, line);) {
    is_report |= contains(line, "pcoord-report");
    if (starts_with(line, "Rss:") && std::exchange(is_report, false)) {
      usage.memory_kib -= std::stol(line.substr(4));
    }
  }
  for (std::ifstream status(folder + "status"); std::getline(status, line);) {
    auto number = [&] { return std::stol(line.substr(line.find(':') + 1)); };
    for (const char *kind : {"RssAnon:", "RssShmem:", "VmSwap:"}) {
      if (starts_with(line, kind)) usage.memory_kib += number();
    }
    if (starts_with(line, "Threads:")) usage.threads = number();
  }
  return usage;
}

Identity identify(pid_t pid) {
  Identity identity;
  identity.pid = pid;
  std::string line;
  std::getline(std::ifstream(text("/proc/%d/stat", pid)), line);
  size_t open = line.find('('), close = line.rfind(')');
  if (close == std::string::npos) return identity;
  identity.name = line.substr(open + 1, close - open - 1);
  sscanf(&line[close],
         ") %c %d %*s %*s %*s %*s %*s %*s %*s %*s %*s %*s %*s %*s %*s %*s %*s %*s %*s %llu",
         &identity.state, &identity.parent, &identity.started);
  return identity;
}
