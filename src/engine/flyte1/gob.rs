//! Reads the state of a legacy map task from Go's gob encoding.
//!
//! Type ids differ between processes and nested types between versions, so fields are found by name. The input is
//! not trusted: every step consumes a byte of it, nesting is capped, and only the wanted fields are kept.

use std::collections::HashMap;

use super::packed::Packed;

const MAX_DEPTH: u8 = 16;
const MAX_TYPES: usize = 256;
const MAX_FIELDS: usize = 256;

// Go's predefined type ids.
const INT: i64 = 2;
const UINT: i64 = 3;
const BOOL: i64 = 1;
const FLOAT: i64 = 4;
const BYTES: i64 = 5;
const STRING: i64 = 6;

#[derive(Debug, Default, PartialEq, Eq)]
pub struct LegacyState {
    pub phase: u64,
    pub subtask_phases: Packed,
    pub retries: Packed,
}

/// `None` for a stream that is cut short, malformed, or another plugin's state.
pub fn decode(stream: &[u8]) -> Option<LegacyState> {
    let mut stream = Reader(stream);
    let mut decoder = Decoder::default();
    loop {
        let mut message = Reader(stream.bytes()?);
        let id = message.int()?;
        if id >= 0 {
            let Type::Struct(fields) = decoder.types.get(&id)? else { return None };
            fields.iter().find(|(name, _)| *name == b"ArrayStatus")?;
            let mut state = LegacyState::default();
            decoder.value(&mut message, id, &mut Vec::new(), &mut state, 0)?;
            return Some(state);
        }
        if decoder.types.len() == MAX_TYPES {
            return None;
        }
        decoder.types.insert(id.checked_neg()?, message.definition()?);
    }
}

enum Type<'a> {
    Struct(Vec<(&'a [u8], i64)>),
    List(i64),
    Map(i64, i64),
    /// A type that encodes itself, as one byte string.
    Opaque,
}

#[derive(Default)]
struct Decoder<'a> {
    types: HashMap<i64, Type<'a>>,
}

impl<'a> Decoder<'a> {
    fn value(
        &self,
        input: &mut Reader<'a>,
        id: i64,
        path: &mut Vec<&'a [u8]>,
        state: &mut LegacyState,
        depth: u8,
    ) -> Option<()> {
        let depth = Some(depth + 1).filter(|depth| *depth <= MAX_DEPTH)?;
        match id {
            UINT => keep(state, path, input.uint()?),
            BOOL | INT | FLOAT => input.uint().map(drop),
            BYTES | STRING => input.bytes().map(drop),
            _ => match self.types.get(&id)? {
                Type::Opaque => input.bytes().map(drop),
                Type::List(element) => {
                    (0..input.uint()?).try_for_each(|_| self.value(input, *element, path, state, depth))
                }
                Type::Map(key, element) => (0..input.uint()?).try_for_each(|_| {
                    [key, element].into_iter().try_for_each(|id| self.value(input, *id, path, state, depth))
                }),
                Type::Struct(fields) => input.fields(|input, number| {
                    let (name, id) = *fields.get(number)?;
                    path.push(name);
                    self.value(input, id, path, state, depth)?;
                    path.pop().map(drop)
                }),
            },
        }
    }
}

fn keep(state: &mut LegacyState, path: &[&[u8]], value: u64) -> Option<()> {
    let (array, field) = match path {
        [b"CurrentPhase"] => {
            state.phase = value;
            return Some(());
        }
        [b"ArrayStatus", b"Detailed", field] => (&mut state.subtask_phases, *field),
        [b"RetryAttempts", field] => (&mut state.retries, *field),
        _ => return Some(()),
    };
    match field {
        b"BitSet" => array.words.get_or_insert_default().push(value.try_into().ok()?),
        b"ItemSize" => array.bits_per_item = value,
        b"ItemsCount" => array.count = value,
        _ => {}
    }
    Some(())
}

struct Reader<'a>(&'a [u8]);

impl<'a> Reader<'a> {
    /// One byte below 128; otherwise a negated byte count, then that many bytes, high first.
    fn uint(&mut self) -> Option<u64> {
        let first = *self.0.split_off_first()?;
        if first < 0x80 {
            return Some(first.into());
        }
        let bytes = self.0.split_off(..usize::from(first.wrapping_neg())).filter(|bytes| bytes.len() <= 8)?;
        Some(bytes.iter().fold(0, |value, byte| value << 8 | u64::from(*byte)))
    }

    /// The lowest bit is the sign.
    fn int(&mut self) -> Option<i64> {
        let raw = self.uint()?;
        let magnitude = (raw >> 1).cast_signed();
        Some(if raw & 1 == 1 { !magnitude } else { magnitude })
    }

    fn bytes(&mut self) -> Option<&'a [u8]> {
        let length = self.uint()?.try_into().ok()?;
        self.0.split_off(..length)
    }

    /// A struct: each field follows its distance from the one before, and a distance of 0 ends it.
    fn fields(&mut self, mut field: impl FnMut(&mut Self, usize) -> Option<()>) -> Option<()> {
        let mut next = 0_usize;
        loop {
            match usize::try_from(self.uint()?).ok()? {
                0 => return Some(()),
                distance => next = next.checked_add(distance)?,
            }
            field(self, next - 1)?;
        }
    }

    /// The struct of a name and a type id that describes both types and their fields.
    fn named_type(&mut self) -> Option<(&'a [u8], i64)> {
        let (mut name, mut id) = (&[][..], 0);
        self.fields(|input, number| match number {
            0 => input.bytes().map(|bytes| name = bytes),
            _ => input.int().map(|int| id = int),
        })?;
        Some((name, id))
    }

    /// A struct with one field set, whose number says what kind of type is defined.
    fn definition(&mut self) -> Option<Type<'a>> {
        const STRUCT: usize = 2;
        const MAP: usize = 3;
        let mut defined = None;
        self.fields(|input, kind| {
            let (mut ids, mut fields) = ([0; 3], Vec::new());
            input.fields(|input, number| match (kind, number) {
                (_, 0) => input.named_type().map(drop),
                (STRUCT, _) => (0..input.uint()?).try_for_each(|_| {
                    input.named_type().filter(|_| fields.len() < MAX_FIELDS).map(|it| fields.push(it))
                }),
                _ => ids.get_mut(number).zip(input.int()).map(|(slot, id)| *slot = id),
            })?;
            defined = Some(match kind {
                0 | 1 => Type::List(ids[1]),
                STRUCT => Type::Struct(fields),
                MAP => Type::Map(ids[1], ids[2]),
                _ => Type::Opaque,
            });
            Some(())
        })?;
        defined
    }
}
