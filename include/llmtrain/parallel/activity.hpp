#pragma once

#include <string>

#include "llmtrain/core/integers.hpp"

namespace llmtrain::parallel {

/// Names what this rank does from now on, such as "update 17", for the report of a stall.
void set_activity(std::string name);

/// While one exists, this rank waits for others. Any thread may make one.
class Waiting {
 public:
  enum class On { host, gpu };

  explicit Waiting(On where = On::host);
  Waiting(const Waiting&) = delete;
  Waiting& operator=(const Waiting&) = delete;
  ~Waiting();

 private:
  On where_;
};

struct Activity {
  std::string name;
  bool waits = false;
  bool waits_on_gpu = false;
  Index waits_ended = 0;
};

/// Any thread may ask.
Activity current_activity();

}  // namespace llmtrain::parallel
