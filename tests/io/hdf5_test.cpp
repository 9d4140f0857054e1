#include "llmtrain/io/hdf5.hpp"

#include <numeric>

#include <fcntl.h>
#include <gmock/gmock.h>
#include <sys/file.h>
#include <unistd.h>

#include "io/file_size_limit.hpp"
#include "llmtrain/io/files.hpp"
#include "support/support.hpp"

namespace llmtrain::io {
namespace {

namespace fs = std::filesystem;
using test::error_of;
using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;

struct Hdf5OnRanks : testing::Test {
  parallel::Communicator world = parallel::Communicator::world();
  test::Scratch scratch{world};
  fs::path path = scratch.path() / "a.h5";

  void write_step(Index step, Index version = 1) const {
    Hdf5Writer writer(path, "test", version, world);
    writer.set_attribute("step", step);
    writer.write_text("note", "some text");
    writer.commit();
  }

  void expect_no_file() const {
    world.barrier();
    EXPECT_TRUE(fs::is_empty(scratch.path()));
    world.barrier();  // or the root could start its next file while another rank looks
  }
};

TEST_F(Hdf5OnRanks, EachRankWritesItsRows) {
  std::vector<float> matrix(Index{7} * 5);
  std::iota(matrix.begin(), matrix.end(), 0.5F);
  const std::string long_text(100'000, 'x');
  Hdf5Writer first(path, "test", 1, world);
  Hdf5Writer writer = std::move(first);
  Hdf5Array array = writer.create("model/block/w", Stored::f32, {7, 5});
  const Range mine = world.share({0, 7});
  world.agree([&] {
    array.write(mine, std::as_bytes(std::span(matrix).subspan(mine.begin * 5, mine.size() * 5)));
  });
  writer.write_all<Index>("model/steps", std::vector<Index>{-1, Index{1} << 40});
  writer.write_all<double>("empty", {});
  writer.write_text("deck", long_text);
  writer.set_attribute("sum", 1, "model/block/w");
  writer.set_attribute("sum", Index{1} << 50, "model/block/w");
  writer.set_attribute("name", "größe", "new/group");
  writer.set_attribute("blank", "");
  EXPECT_FALSE(fs::exists(path));
  writer.commit();

  const Hdf5Reader reader(path, "test", 1);
  EXPECT_EQ(reader.read_all<float>("model/block/w"), matrix);
  EXPECT_THAT(reader.array("/model/block/w").shape(), ElementsAre(7, 5));
  EXPECT_THAT(reader.read_all<Index>("model/steps"), ElementsAre(-1, Index{1} << 40));
  EXPECT_TRUE(reader.read_all<double>("empty").empty());
  EXPECT_EQ(reader.text("deck"), long_text);
  EXPECT_EQ(reader.integer_attribute("sum", "model/block/w"), Index{1} << 50);
  EXPECT_EQ(reader.text_attribute("name", "new/group"), "größe");
  EXPECT_EQ(reader.text_attribute("blank"), "");
  EXPECT_THAT(reader.children("model"), ElementsAre("block", "steps"));
  EXPECT_TRUE(reader.has("/model/block"));
  EXPECT_FALSE(reader.has("other/block/w"));
  EXPECT_THAT(error_of([&] { (void)reader.read_all<float>("model/steps"); }, ExitStatus::failed),
              HasSubstr("element type"));
  EXPECT_THAT(error_of(
                  [&] {
                    reader.array("empty").read({0, 1}, {});
                  },
                  ExitStatus::failed),
              HasSubstr("rows 0 to 1"));
}

TEST_F(Hdf5OnRanks, RefusesOtherKindsAndNewerVersions) {
  write_step(1, 3);
  EXPECT_THAT(error_of([&] { Hdf5Reader(path, "log", 3); }), HasSubstr("format 'test'"));
  EXPECT_THAT(error_of([&] { Hdf5Reader(path, "test", 2); }), HasSubstr("format_version 3"));
}

TEST_F(Hdf5OnRanks, DamageIsAFailureThatNamesTheFile) {
  write_step(1);
  const std::string whole = read_file(path, 1 << 20);
  std::string flipped = whole;
  flipped[whole.find("step")] ^= 1;
  for (const std::string& content :
       {whole.substr(0, whole.size() - 1), flipped, std::string("text"), std::string()}) {
    const auto damaged = scratch.write("damaged.h5", content);
    EXPECT_THAT(error_of([&] { Hdf5Reader(damaged, "test", 1); }, ExitStatus::failed),
                HasSubstr("damaged.h5: cannot read"));
  }
}

TEST_F(Hdf5OnRanks, ReadersAndTheirLocksDisturbNothing) {
  write_step(1);
  const int holder = open(path.c_str(), O_RDONLY);
  world.on_root([&] { EXPECT_EQ(flock(holder, LOCK_EX), 0); });
  const Hdf5Reader old(path, "test", 1);
  write_step(2);
  EXPECT_EQ(old.integer_attribute("step"), 1);
  EXPECT_EQ(Hdf5Reader(path, "test", 1).integer_attribute("step"), 2);
  close(holder);
}

TEST_F(Hdf5OnRanks, OneRankAloneCanAbandonAFile) {
  auto writer = std::make_unique<Hdf5Writer>(path, "test", 1, world);
  writer->write_text("a", "text");
  if (world.rank() == world.size() - 1) writer.reset();
  expect_no_file();
  writer.reset();
  write_step(4);
  EXPECT_EQ(Hdf5Reader(path, "test", 1).integer_attribute("step"), 4);
}

TEST_F(Hdf5OnRanks, AFullDiskFailsEveryRankAndLeavesNoFile) {
  const std::vector<std::byte> row(100'000);
  // With no room for the data, and with none for the metadata that follows it.
  for (const bool data_fits : {false, true}) {
    const auto overfill = [&] {
      Hdf5Writer writer(path, "test", 1, world);
      const test::FileSizeLimit full(row.size() * world.size() + (data_fits ? 3000 : 0));
      Hdf5Array array = writer.create("a", Stored::u8, {world.size(), std::ssize(row)});
      world.agree([&] { array.write({world.rank(), world.rank() + 1}, row); });
      for (int i = 0; i < 2000; ++i) writer.create(std::to_string(i), Stored::u8, {0});
      writer.commit();
    };
    EXPECT_THAT(error_of(overfill, ExitStatus::failed),
                AllOf(HasSubstr("a.h5"), HasSubstr("cannot write")));
    expect_no_file();
    world.barrier();
  }
}

TEST_F(Hdf5OnRanks, ALongPathIsRefusedOnlyForSeveralRanks) {
  path = scratch.write(std::string(230, 'd') + "/a.h5", "old");
  if (world.size() > 1) {
    EXPECT_THAT(error_of([&] { write_step(1); }), HasSubstr("too long"));
  } else {
    write_step(1);
    EXPECT_EQ(Hdf5Reader(path, "test", 1).integer_attribute("step"), 1);
  }
}

TEST_F(Hdf5OnRanks, AMissingFolderIsNamed) {
  EXPECT_THAT(error_of([&] { Hdf5Writer(scratch.path() / "no/a.h5", "test", 1, world); },
                       ExitStatus::failed),
              HasSubstr("No such file"));
}

}  // namespace
}  // namespace llmtrain::io
