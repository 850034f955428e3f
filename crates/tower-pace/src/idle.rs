//! Tells the per-key layer which state it may forget.

/// A layer whose state can be at rest.
///
/// Tuples of layers are layers too, and are idle when all their members are.
pub trait Idle {
    /// Whether a new layer in its place would let nothing more through: nobody waits, no permit is
    /// out, no pause is running and the quota has refilled.
    fn is_idle(&self) -> bool;
}

macro_rules! idle_tuples {
    () => {};
    ($first:ident $($rest:ident)*) => {
        impl<$first: Idle, $($rest: Idle),*> Idle for ($first, $($rest,)*) {
            #[expect(non_snake_case, reason = "the type names serve as bindings")]
            fn is_idle(&self) -> bool {
                let ($first, $($rest,)*) = self;
                $first.is_idle() $(&& $rest.is_idle())*
            }
        }
        idle_tuples!($($rest)*);
    };
}

idle_tuples!(A B C D E F G H);
