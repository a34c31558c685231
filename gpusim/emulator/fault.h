#pragma once

#include <sstream>
#include <stdexcept>

namespace gpusim {

// What a card would refuse, hang on, or get wrong only some of the time.
struct Fault : std::runtime_error {
  using std::runtime_error::runtime_error;
};

template <class... Parts>
std::string text_of(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(Parts... parts) {
  throw Fault(text_of(parts...));
}

}  // namespace gpusim
