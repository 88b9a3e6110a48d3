from stillhouse.data.writing import Part, StoreWriter


def write_store(folder, items, facts):
    writer = StoreWriter(folder)
    writer.add(Part.of(items))
    writer.finish(facts)
