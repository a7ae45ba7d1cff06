//! The few protobuf messages that a task hands to Flyte, encoded by hand.

fn varint(mut value: usize) -> Vec<u8> {
    let mut bytes = Vec::new();
    loop {
        let low = u8::try_from(value & 0x7f).unwrap();
        value >>= 7;
        bytes.push(if value == 0 { low } else { low | 0x80 });
        if value == 0 {
            return bytes;
        }
    }
}

pub fn number(field: usize, value: usize) -> Vec<u8> {
    [varint(field << 3), varint(value)].concat()
}

pub fn bytes(field: usize, content: impl AsRef<[u8]>) -> Vec<u8> {
    [varint(field << 3 | 2), varint(content.as_ref().len()), content.as_ref().into()].concat()
}

pub fn message(field: usize, parts: &[Vec<u8>]) -> Vec<u8> {
    bytes(field, parts.concat())
}

/// An `ErrorDocument` for a user's error that may be retried.
pub fn error_document(text: &str) -> Vec<u8> {
    message(1, &[bytes(1, "USER:RuntimeError"), bytes(2, text), number(3, 1), number(4, 1)])
}

/// The fields of a task's `Identifier`.
pub fn task_id(name: &str) -> Vec<u8> {
    [number(1, 1), bytes(2, "project"), bytes(3, "domain"), bytes(4, name), bytes(5, "1")].concat()
}

/// The fields of a `TaskTemplate`, which are numbered alike in both versions. Its pod's only argument is its folder.
pub fn task_template(name: &str, retries: usize, interface: &[u8]) -> Vec<u8> {
    let metadata = message(3, &[message(5, &[number(5, retries)])]);
    let container = message(6, &[bytes(1, "app"), bytes(2, "run"), bytes(3, "{{.outputPrefix}}"), bytes(4, "")]);
    [bytes(1, task_id(name)), bytes(2, "container"), metadata, bytes(4, interface), container].concat()
}
