//! Which cases a run has.

use fastrand::Rng;

use crate::case::{Case, DROP_ORDERS, Fault, Pace, Progress, Role, Route, Setting, Traffic};

/// Busy polling takes a core for as long as a case lasts, so a round has this many for each route.
const BUSY_CASES: usize = 6;

/// In each round, every fault strikes each role once under each traffic of each route. The pace
/// alternates, and the progress mode moves on, from one round to the next.
pub fn rounds(seed: u64, rounds: usize) -> Vec<Case> {
    let mut rng = Rng::with_seed(seed);
    let shift = rng.usize(..1000);
    let (mut cases, mut order) = (Vec::new(), 0);
    for round in shift..shift + rounds {
        let (mut random, first) = (Rng::with_seed(seed), cases.len());
        for (index, &route) in Route::ALL.iter().enumerate() {
            for (traffic, fault, victim) in combinations() {
                let pace = (random.usize(..2) + round) % 2;
                let turn = round + index + pace + usize::from(fault.needs_link());
                let mut case = Case {
                    setting: Setting {
                        route,
                        progress: route.modes()[turn % route.modes().len()],
                        pace: Pace::ALL[pace],
                    },
                    traffic,
                    fault,
                    victim,
                    seed: rng.u64(..1 << 24) * DROP_ORDERS,
                };
                if case.is_possible() {
                    // The seed's remainder is the order. This step visits all, spread well.
                    order += if fault == Fault::DropHandles { 37 } else { 0 };
                    case.seed += order % DROP_ORDERS;
                    cases.push(case);
                }
            }
            let (pace, cut) = (Pace::ALL[(round + index) % 2], (round + index) % 5 == 0);
            let alike = cases[first..]
                .iter()
                .filter(|case| case.setting.route == route && case.fault.needs_link() == cut);
            let setting = Setting {
                route,
                progress: Progress::Busy,
                pace,
            };
            let busy = rng.choose_multiple(alike.copied(), BUSY_CASES);
            cases.extend(busy.into_iter().map(|case| Case { setting, ..case }));
        }
    }
    rng.shuffle(&mut cases);
    cases
}

fn combinations() -> impl Iterator<Item = (Traffic, Fault, Role)> {
    Traffic::ALL.iter().flat_map(|&traffic| {
        let roles = move |&fault| Role::ALL.iter().map(move |&role| (traffic, fault, role));
        Fault::ALL.iter().flat_map(roles)
    })
}

#[test]
fn six_rounds_cover_every_mode_pace_and_drop_order() {
    let cases = rounds(7, 6);
    for case in rounds(7, 1) {
        let busy = |other: &Case| {
            other.setting
                == Setting {
                    progress: Progress::Busy,
                    ..case.setting
                }
        };
        assert!(cases.iter().any(busy), "{case} with busy polling");
        for &progress in case.setting.route.modes() {
            for &pace in Pace::ALL {
                let setting = Setting {
                    progress,
                    pace,
                    ..case.setting
                };
                let like = |other: &Case| {
                    *other
                        == Case {
                            setting,
                            seed: other.seed,
                            ..case
                        }
                };
                assert!(cases.iter().any(like), "{case} under {setting:?}");
            }
        }
    }
    for order in 0..DROP_ORDERS {
        let drops =
            |case: &Case| case.fault == Fault::DropHandles && case.seed % DROP_ORDERS == order;
        assert!(cases.iter().any(drops), "order {order}");
    }
}
