#pragma once

#include "absl/strings/string_view.h"

namespace caravan {

// The default source of the text workloads' prompts: English prose, written for this purpose.
inline constexpr absl::string_view kSampleText = R"(
The town stands where the river leaves the hills and begins to slow down, and for most of its
history it has lived from that accident of geography. Timber came down from the forests in spring,
grain came up from the plain in autumn, and both had to change boats at the foot of the rapids. The
people who carried the loads needed somewhere to sleep, the people who owned the loads needed
somewhere to argue about prices, and within a generation there was a market, a church and a jail.

The first bridge was built of oak and lasted eleven years. The second was built of stone, by a mason
who had never built anything larger than a barn, and it is still in use. He spent two summers
watching the water before he laid a single block, which the council took for laziness and nearly
dismissed him for. His notebooks show what he was doing. Every morning he dropped a cork from the
same rock, counted his pulse until it passed a willow on the far bank, and wrote the number down.
From those figures he chose where to put the piers, and he gave each of them a sharp edge on the
upstream side so that ice would split against it instead of piling up.

Floods were accepted as part of the bargain. Houses near the quay had tiled ground floors and wide
staircases, so that furniture could be carried up in an hour, and every family knew which neighbor
owned a boat. The marks on the wall of the customs house record nineteen serious floods in three
centuries. The highest is above the door. In that year the water rose at night, after a week of warm
rain had fallen on deep snow, and the only warning came from a miller's daughter who rode twelve
miles in the dark. Nobody in the town drowned, but the winter's flour was lost, and the following
months are remembered in several songs, none of them cheerful.

Afterwards the council paid for a line of gauges along the upper valley, and hired farmers to read
them twice a day. The readings were sent by messenger at first and later by telegraph. A retired
schoolteacher copied them into a ledger, and it was she who noticed that the height of the river at
the bridge could be predicted, a day and a half ahead, from just three of the numbers. Her rule fit
on a postcard. Engineers from the capital were polite about it and went on using their own method,
which needed a week of calculation and was usually wrong by about the same amount.

The railway arrived late and changed everything quickly. Within ten years the barges were gone, the
warehouses were empty, and the men who had worked on the quay were laying track or had emigrated. For
a while it seemed that the town would become a village again. What saved it was the same drop in the
river that had once forced the boats to stop. A company from the coast bought the old mill, put a
turbine where the wheel had been, and began to sell electricity to anyone who would pay for a wire.
The first customers were a brewery and a dentist. Then came a paper factory, a workshop that made
clocks, and a printer who specialized in seed catalogs and railway timetables.

Prosperity had a smell. By the middle of the last century the water below the paper factory was the
color of strong tea, and the salmon, which servants had once complained of eating too often, had not
been seen for forty years. Children were told not to swim. The change began with a club of anglers who
had nothing left to catch and therefore plenty of time. They took samples every Sunday, paid a
pharmacist to analyze them, and published the results in the local newspaper next to the football
scores. The owners threatened to close the factory, then threatened to sue, and finally installed
filters, which turned out to recover enough fiber to pay for themselves in six years.

The fish took longer. A ladder of concrete pools was built beside the dam, and for eight seasons a
volunteer sat next to it with a notebook and recorded nothing but eels. The first salmon came up on a
wet afternoon in October, while he was eating his lunch, and he was not believed until a second one
was photographed the following week. Today a camera does the counting, and the total is shown on a
screen in the library, where people check it as they might check the weather.

Visitors usually come for the bridge and stay about two hours. Those who stay longer discover that
the best view is from the cemetery, that the bakery behind the station sells out before nine, and
that almost every resident has an opinion about the new flood wall. Some say that it is too low and
will fail when it is needed. Others say that it is too high, and that a town which cannot see its
river will forget why it is there. The council has compromised by ordering panels of thick glass for
the stretch along the old quay. They were supposed to be delivered last spring, but the road was
under water at the time, and the driver turned around and went home.
)";

}  // namespace caravan
