//! Writes the few fields of a legacy map task's state that matter, in Go's gob encoding.

const UINT: i64 = 3;

fn uint(value: u64) -> Vec<u8> {
    let bytes: Vec<_> = value.to_be_bytes().into_iter().skip_while(|byte| *byte == 0).collect();
    match u8::try_from(value) {
        Ok(small @ ..0x80) => vec![small],
        _ => [vec![u8::try_from(bytes.len()).unwrap().wrapping_neg()], bytes].concat(),
    }
}

fn int(value: i64) -> Vec<u8> {
    uint((if value < 0 { !value << 1 | 1 } else { value << 1 }).cast_unsigned())
}

fn sized(bytes: &[u8]) -> Vec<u8> {
    [&uint(bytes.len() as u64), bytes].concat()
}

fn list(items: &[Vec<u8>]) -> Vec<u8> {
    [uint(items.len() as u64), items.concat()].concat()
}

/// A struct with every field set.
fn fields(values: &[Vec<u8>]) -> Vec<u8> {
    values.iter().flat_map(|value| [&[1], &value[..]].concat()).chain([0]).collect()
}

fn named(name: &str, id: i64) -> Vec<u8> {
    fields(&[sized(name.as_bytes()), int(id)])
}

/// `kind` is 2 for a slice and 3 for a struct.
fn define(name: &str, id: i64, kind: u8, parts: Vec<u8>) -> Vec<u8> {
    sized(&[int(-id), vec![kind], fields(&[named(name, id), parts]), vec![0]].concat())
}

/// Four bits to an item, high bit first.
pub fn pack(items: &[u32]) -> Vec<u32> {
    items
        .chunks(8)
        .map(|chunk| chunk.iter().enumerate().map(|(at, item)| item.reverse_bits() >> 28 << (4 * at)).sum())
        .collect()
}

pub fn state(phases: &[u32], retries: &[u32]) -> Vec<u8> {
    const CHECKING_SUBTASKS: u64 = 4;
    let members =
        |members: &[(&str, i64)]| list(&members.iter().map(|(name, id)| named(name, *id)).collect::<Vec<_>>());
    let array = |items: &[u32]| {
        fields(&[
            list(&pack(items).into_iter().map(|word| uint(word.into())).collect::<Vec<_>>()),
            uint(4),
            uint(items.len() as u64),
        ])
    };
    [
        define("State", 65, 3, members(&[("CurrentPhase", UINT), ("ArrayStatus", 66), ("RetryAttempts", 67)])),
        define("ArrayStatus", 66, 3, members(&[("Detailed", 67)])),
        define("CompactArray", 67, 3, members(&[("BitSet", 68), ("ItemSize", UINT), ("ItemsCount", UINT)])),
        define("BitSet", 68, 2, int(UINT)),
        sized(&[int(65), fields(&[uint(CHECKING_SUBTASKS), fields(&[array(phases)]), array(retries)])].concat()),
    ]
    .concat()
}
