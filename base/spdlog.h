#pragma once

// Include this instead of spdlog/spdlog.h. With fmt 9, every translation unit that logs would
// otherwise compile fmt's whole formatter, which takes several seconds.

#include "spdlog/spdlog.h"

#if FMT_VERSION / 10000 == 9
// logging.cc has the instantiation.
extern template void fmt::detail::vformat_to<char>(fmt::detail::buffer<char>&, fmt::string_view,
                                                   fmt::format_args, fmt::detail::locale_ref);
#endif
